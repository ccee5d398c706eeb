"""Reading a JSON object that a guest wrote. It imports nothing heavy, since every start needs it."""

from typing import Any, Self, TypeVar

from zeish_kernel.base.text import encodable
from zeish_kernel.errors import GuestError, RequestRefused, ZeishError

T = TypeVar("T")


def field_of(content: dict[str, Any], name: str) -> dict[str, Any]:
    """An object inside another, or an empty one if it is anything else."""
    value = content.get(name)
    return value if isinstance(value, dict) else {}


class Fields:
    """Each method returns a value of its type and within its bound, or refuses the request."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = data

    def _refuse(self, name: str, wanted: str) -> ZeishError:
        return RequestRefused(f"`{name}` must be {wanted}.")

    def _checked(self, name: str, value: Any, longest: int) -> str:
        if not isinstance(value, str) or len(value) > longest:
            raise self._refuse(name, f"text of at most {longest} characters")
        return encodable(value)

    def text(self, name: str, longest: int = 1000) -> str:
        return self._checked(name, self._data.get(name), longest)

    def path(self, name: str) -> str:
        """As it came, since one that isn't UTF-8 has surrogates."""
        self.text(name, 4096)
        return str(self._data[name])

    def optional(self, name: str) -> str | None:
        return None if self._data.get(name) is None else self.text(name)

    def texts(self, name: str, most: int, longest: int = 1000) -> list[str]:
        values = self._data.get(name)
        if not isinstance(values, list) or len(values) > most:
            raise self._refuse(name, f"a list of at most {most} entries")
        return [self._checked(name, value, longest) for value in values]

    def each(self, name: str, kind: type[T]) -> list[T]:
        """A list's entries of this type, as they came. An older guest may give no such list."""
        values = self._data.get(name)
        return [value for value in values if isinstance(value, kind)] if isinstance(values, list) else []

    def table(self, name: str) -> dict[str, str]:
        """As it came, since a file's name that isn't UTF-8 has surrogates."""
        value = self._data.get(name)
        if not isinstance(value, dict) or not all(isinstance(item, str) for item in value.values()):
            raise self._refuse(name, "a mapping to text")
        return value

    def inner(self, name: str) -> Self:
        return type(self)(field_of(self._data, name))

    def names(self, most: int, longest: int) -> list[str]:
        return type(self)({"names": list(self._data)}).texts("names", most, longest)

    def number(self, name: str, allowed: range = range(-1 << 64, 1 << 64)) -> int:
        if type(value := self._data.get(name)) is not int or value not in allowed:
            raise self._refuse(name, "a whole number")
        return value

    def whole(self, name: str) -> int | None:
        return None if self._data.get(name) is None else self.number(name, range(1 << 62))

    def seconds(self, name: str) -> float | None:
        value = self._data.get(name)
        if value is not None and not (type(value) in (int, float) and 0 < value < 1e9):
            raise self._refuse(name, "a number of seconds above 0")
        return value

    def flag(self, name: str) -> bool:
        return self._data.get(name) is True


class Answer(Fields):
    """What the host asked for, so a wrong field is the guest's failure."""

    def _refuse(self, name: str, wanted: str) -> ZeishError:
        return GuestError(f"The guest's `{name}` makes no sense", cure="restart the kernel")
