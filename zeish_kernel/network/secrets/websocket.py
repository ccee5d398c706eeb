"""Takes the values out of what a server says in a WebSocket. Free of I/O."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace

from wsproto.connection import CLIENT, SERVER, Connection
from wsproto.events import BytesMessage, CloseConnection, Event, Ping, Pong, TextMessage

from zeish_kernel.network.secrets.swapping import Swap


class Inbound:
    """What may begin a value waits for the rest of its message, however late, and for no longer."""

    def __init__(self, swap: Swap) -> None:
        self._has_closed = False
        self._of_messages, self._of_controls = swap, copy.copy(swap)  # a ping may come within a message
        self._from_server, self._to_guest = Connection(CLIENT), Connection(SERVER)

    def frames(self, data: bytes) -> Iterator[bytes]:
        """Nothing follows a close, which is also what a malformed frame becomes."""
        if not self._has_closed:
            self._from_server.receive_data(data)
            for event in self._from_server.events():
                self._has_closed = isinstance(event, CloseConnection)
                yield self._to_guest.send(self._shown(event))
                if self._has_closed:
                    return

    def _shown(self, event: Event) -> Event:
        """Lengths stay, as a message may state those of its parts."""

        def control(data: bytes) -> bytes:
            return self._of_controls.piece(data, last=True, same_length=True)

        def part(data: bytes, last: bool) -> bytes:
            return self._of_messages.piece(data, last=last, same_length=True)

        match event:
            case TextMessage():
                return replace(event, data=part(event.data.encode(), event.message_finished).decode())
            case BytesMessage():
                return replace(event, data=part(bytes(event.data), event.message_finished))
            case Ping() | Pong():
                return replace(event, payload=control(bytes(event.payload)))
            case CloseConnection(reason=str(reason)):
                return replace(event, reason=control(reason.encode()).decode())
        return event
