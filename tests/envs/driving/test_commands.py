"""`fedrac maps`, with a stand-in for the Overpass API on loopback."""

import gzip
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs

import pytest
from typer.testing import CliRunner

from fedrac.cli.maps import app
from fedrac.core.errors import BadInput, RunFailed
from fedrac.envs.driving import overpass
from fedrac.envs.driving.maps import find_maps

BOX = ["--box", "-33.87,151.2,-33.86,151.21"]


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


class Overpass(BaseHTTPRequestHandler):
    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.server.requests.append((self.headers["User-Agent"], form["data"][0]))
        answers = self.server.answers  # the last one is repeated
        status, headers, body = answers.pop(0) if len(answers) > 1 else answers[0]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode() if isinstance(body, str) else body)

    def log_message(self, *args):
        """Keeps the test's output clean."""


@pytest.fixture
def server(town_xml, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDRAC_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Overpass) as server:
        server.answers, server.requests, server.pauses = [(200, {}, town_xml)], [], []
        url = f"http://127.0.0.1:{server.server_port}/api/interpreter"
        server.fetch = lambda *words: run("fetch", "--server", url, *words)
        monkeypatch.setattr(overpass, "sleep", server.pauses.append)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_fetch_gets_the_ten_areas_once(server, town_xml):
    printed = server.fetch().stdout.splitlines()
    assert printed == [str(path) for path in find_maps(None)]
    assert len({query for _, query in server.requests}) == len(printed) == 10
    assert all(agent.startswith("fedrac/") for agent, _ in server.requests)
    assert gzip.decompress(find_maps(None)[0].read_bytes()).decode() == town_xml

    find_maps(None)[3].unlink()
    server.fetch()
    assert len(server.requests) == 11
    server.fetch("--force")
    assert len(server.requests) == 21


def test_a_users_box_stays_out_of_the_papers_areas(server, tmp_path):
    result = server.fetch(*BOX, "--name", "悉尼")
    assert result.stdout == f"{tmp_path / 'my-maps' / '悉尼.osm.gz'}\n"
    assert f"population.maps={tmp_path / 'my-maps'}" in result.stderr
    [(_, query)] = server.requests
    assert "(-33.8700000,151.2000000,-33.8600000,151.2100000)" in query
    assert not (tmp_path / "maps").exists()


def error_page(words):
    return f'<?xml version="1.0"?><html><p><strong style="x">Error</strong>: {words} </p></html>'


RATE_LIMITED = error_page("runtime error: Dispatcher_Client::request_read_and_idx::rate_limited.")


@pytest.mark.parametrize("status", [429, 502, 503, 504, 200])
def test_fetch_waits_half_a_minute_or_more_for_a_busy_server(status, server, tmp_path):
    page = RATE_LIMITED if status == 200 else ""
    server.answers[:0] = [(status, {"Retry-After": "7"}, page)] * 2
    server.fetch(*BOX, "--out", tmp_path / "out")
    server.fetch(*BOX, "--out", tmp_path / "out", "--force")
    assert server.pauses == [30, 60]
    assert len(find_maps(tmp_path / "out")) == 1


def test_a_new_command_waits_out_the_last_ones_429(server, monkeypatch, tmp_path):
    server.answers[:0] = [(429, {}, RATE_LIMITED)] * 5
    with pytest.raises(RunFailed, match=r"HTTP 429 \(Error: runtime error: .*rate_limited"):
        server.fetch(*BOX)
    refused_at = (tmp_path / "overpass.busy").stat().st_mtime
    monkeypatch.setattr(overpass, "time", lambda: refused_at + 10)
    server.fetch(*BOX)
    assert server.pauses == [30, 60, 120, 240, 20]


def test_a_packed_answer_is_unpacked(server, town_xml, tmp_path):
    server.answers = [(200, {"Content-Encoding": "gzip"}, gzip.compress(town_xml.encode()))]
    server.fetch(*BOX, "--out", tmp_path / "out")
    assert gzip.decompress(find_maps(tmp_path / "out")[0].read_bytes()).decode() == town_xml


FAILURES = {
    "HTTP 429": lambda xml: (429, {}, ""),
    "HTTP 400 .Error: line 1: \\[2J '<' expected.*not help": lambda xml: (
        400,
        {},
        error_page("line 1:\n\x1b[2J '&lt;' expected"),
    ),
    "HTTP 406.*not help": lambda xml: (406, {}, "<html>Not Acceptable</html>"),
    "HTML page .Error: no such database": lambda xml: (200, {}, error_page("no such database")),
    "limit of 100 MB": lambda xml: (
        200,
        {"Content-Encoding": "gzip"},
        gzip.compress(bytes(10**6)) * 5000,
    ),
    "out of memory": lambda xml: (
        200,
        {},
        xml.replace("</osm>", "<remark>runtime error: Query ran out of memory</remark></osm>"),
    ),
    "cut short": lambda xml: (200, {}, xml[:-100]),
    "No whole answer": lambda xml: (200, {"Content-Length": "99999"}, xml),
    "no roads": lambda xml: (200, {}, "<osm/>"),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_a_failed_download_leaves_no_file(cause, server, town_xml, tmp_path):
    server.answers = [FAILURES[cause](town_xml)]
    with pytest.raises(RunFailed, match=cause):
        server.fetch(*BOX, "--out", tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []
    assert len(server.requests) == (5 if cause == "HTTP 429" else 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--box", "1,2,3"], "not four numbers"),
        (["--box", "1,2,3,4);out;"], "not four numbers"),
        (["--box", "114.15,22.27,114.16,22.28"], "out of order or out of range"),
        (["--box", "nan,0,1,1"], "out of order or out of range"),
        (["--box", "0,0,0.1,0.1"], "123.7 km², past the limit of 25"),
        ([*BOX, "--name", "../up"], "cannot name a file"),
        (["--name", "home"], "Give both"),
    ],
)
def test_bad_options_send_no_request(server, words, message):
    with pytest.raises(BadInput, match=message):
        server.fetch(*words)
    assert server.requests == []


@pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")
def test_show_draws_every_map_and_credits_openstreetmap(town, wake, tmp_path):
    (tmp_path / "中環 $_$.osm").write_bytes(town.read_bytes())
    (tmp_path / "wake.osm").write_bytes(wake.read_bytes())
    result = run("show", tmp_path, "--out", tmp_path / "sheet.svg")
    assert result.stdout.startswith("1. wake: 2 edges, 0.5 km, room for 24 cars\n2. 中環 $_$: ")
    sheet = (tmp_path / "sheet.svg").read_text(encoding="utf-8")
    assert all(text in sheet for text in ("1. wake", "2. 中環", "© OpenStreetMap contributors"))


def test_show_refuses_a_format_it_cannot_write(town):
    with pytest.raises(BadInput, match=r"\.png, \.svg or \.pdf"):
        run("show", town, "--out", "sheet.docx")
