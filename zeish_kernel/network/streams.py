"""A guest's TCP connection, as it arrives over the link."""

from zeish_kernel.base.proxy.streams import PIECE, Client
from zeish_kernel.link import Channel


class GuestStream(Client):
    """One connection, on a channel of its own."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    async def _receive(self) -> bytes:
        return b"".join((await self._channel.receive()).blobs)

    async def write(self, piece: bytes) -> None:
        await self._channel.send({}, piece, ahead=PIECE)  # a guest may have many
