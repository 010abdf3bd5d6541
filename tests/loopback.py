"""An OpenAI-compatible server on 127.0.0.1 that can be told to misbehave."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-0123456789abcdef"


def completion(content, finish_reason="stop", refusal=None):
    message = {"role": "assistant", "content": content, "refusal": refusal}
    choice = {"index": 0, "finish_reason": finish_reason, "message": message}
    usage = {"prompt_tokens": 90, "completion_tokens": 10, "total_tokens": 100}
    return 200, {"id": "1", "object": "chat.completion", "choices": [choice], "usage": usage}


def failure(status, message="trouble", code=None):
    return status, {"error": {"message": message, "code": code}}


def kind_of(body):
    return json.loads(body["messages"][0]["content"].partition("schema: ")[2])["title"]


def data_of(body):
    return json.loads(body["messages"][1]["content"][0]["text"])


def images_of(body):
    return [part["image_url"] for part in body["messages"][1]["content"][1:]]


def good_reply(body):
    kind, data = kind_of(body), data_of(body)
    if kind == "Description":
        rows = [["Cat", "cattle", f"shade {i % 4}"] for i in range(data["patches"])]
        return {"shared": [], "patches": [{"number": i, "atoms": a} for i, a in enumerate(rows, 1)]}
    if kind == "Caption":
        return {"caption": "word " * 60}
    if kind == "Choices":
        return {"choices": [{"number": node["number"], "atom": "Cattle"} for node in data["nodes"]]}
    if kind == "Narrative":
        names = [f'It finds "{link["name"]}".' for link in data["chain"] if link["name"]]
        return {"narrative": " ".join([f'It said "{data["prediction"]}".', *names])}
    scores = {"accuracy": 2, "completeness": 1, "interpretability": 0}
    return {name: {"evidence": "because", "score": score} for name, score in scores.items()}


class Server(ThreadingHTTPServer):
    """`fault(body, position)` may return a status and a payload in place of the good reply."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.fault, self.delay = [], lambda body, position: None, 0
        self.lock, self.active, self.most_active = threading.Lock(), 0, 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            position = len(server.requests)
            server.requests.append(body)
            server.last_path, server.last_headers = self.path, self.headers
            server.active += 1
            server.most_active = max(server.most_active, server.active)
        time.sleep(server.delay)
        if self.headers["Authorization"] != f"Bearer {KEY}":
            status, payload = failure(401, f"Incorrect key: {self.headers['Authorization']}")
        else:
            status, payload = server.fault(body, position) or completion(
                json.dumps(good_reply(body))
            )
        with server.lock:
            server.active -= 1
        content = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
