"""Reading a JSON object that a guest wrote."""

from typing import Any

from zeish_kernel.errors import RequestRefused


class Fields:
    """Each method returns a value of its type and within its bound, or refuses the request."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = data

    def _refuse(self, name: str, wanted: str) -> RequestRefused:
        return RequestRefused(f"`{name}` must be {wanted}.")

    def _checked(self, name: str, value: Any, longest: int) -> str:
        if not isinstance(value, str) or len(value) > longest:
            raise self._refuse(name, f"text of at most {longest} characters")
        return value.encode(errors="replace").decode()

    def text(self, name: str, longest: int = 1000) -> str:
        return self._checked(name, self._data.get(name), longest)

    def optional(self, name: str) -> str | None:
        return None if self._data.get(name) is None else self.text(name)

    def texts(self, name: str, most: int, longest: int = 1000) -> list[str]:
        values = self._data.get(name)
        if not isinstance(values, list) or len(values) > most:
            raise self._refuse(name, f"a list of at most {most} entries")
        return [self._checked(name, value, longest) for value in values]

    def whole(self, name: str) -> int | None:
        value = self._data.get(name)
        if value is not None and not (type(value) is int and 0 <= value < 1 << 62):
            raise self._refuse(name, "a whole number")
        return value

    def seconds(self, name: str) -> float | None:
        value = self._data.get(name)
        if value is not None and not (type(value) in (int, float) and 0 < value < 1e9):
            raise self._refuse(name, "a number of seconds above 0")
        return value

    def has(self, name: str) -> bool:
        return name in self._data

    def flag(self, name: str) -> bool:
        return self._data.get(name) is True
