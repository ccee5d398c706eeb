"""A web server for a guest to run, and a client that reaches it by the link that `%forward` shows."""

import re

import httpx

SERVER = """
import tornado.web, tornado.websocket
class Page(tornado.web.RequestHandler):
    def get(self):
        self.write(f"{word} {self.request.headers.get('Cookie')}")
    def post(self):
        self.write(self.request.body)
class Echo(tornado.websocket.WebSocketHandler):
    def on_message(self, text):
        self.write_message(f"{word} {text}")
word = "first"
server = tornado.web.Application([("/", Page), ("/echo", Echo)]).listen(8501, "127.0.0.1")
"""


class Link:
    """Browsers take any NAME.localhost for loopback, and other clients must be told."""

    def __init__(self, kernel, port=8501):
        self.shown = kernel.run(f"%forward {port}").shown
        self.url, self.host, self.port = re.search(r"http://(\w{32}\.localhost:(\d+))/", self.shown).group(
            0, 1, 2
        )

    def ask(self, method="GET", host=None, **options):
        url, headers = f"http://127.0.0.1:{self.port}/", {"Host": host or self.host}
        return httpx.request(method, url, headers=headers, timeout=120, trust_env=False, **options)

    async def echo(self, text):
        from tornado.httpclient import HTTPRequest
        from tornado.websocket import websocket_connect

        headers = {"Host": self.host, "Origin": self.url[:-1]}
        socket = await websocket_connect(HTTPRequest(f"ws://127.0.0.1:{self.port}/echo", headers=headers))
        await socket.write_message(text)
        answer = await socket.read_message()
        socket.close()
        return answer
