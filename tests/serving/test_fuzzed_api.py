"""schemathesis drives each route from /openapi.json: no 500, no hang, and only the responses that it documents."""

import subprocess
import sys

import pytest

from tests.serving import servers

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"


@pytest.mark.clients
def test_schemathesis_finds_nothing(engine, template, tmp_path, pytestconfig):
    examples = 2000 if pytestconfig.getoption("thorough") else 100
    options = f"--checks {CHECKS} --max-examples {examples} --seed 0 --request-timeout 60 --generation-database none"
    with servers.in_thread(engine, template, api_key="key") as url:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json", *options.split()]
        run = subprocess.run(
            [*command, "-H", "Authorization: Bearer key"], cwd=tmp_path, capture_output=True, text=True
        )
        seen = servers.metrics(url, headers={"authorization": "Bearer key"})
    answered = {name: int(count) for name, count in seen.items() if name.startswith("akvjax_requests_total")}
    print(run.stdout[-300:], *answered.items(), sep="\n")
    assert run.returncode == 0, run.stdout + run.stderr
    for route in "chat/completions", "completions", "cache/plan":  # or it never got past the first checks
        assert all(answered[f"akvjax_requests_total /v1/{route} {status}"] >= 10 for status in (200, 400))
    assert not [name for name in answered if name.split()[-1].startswith("5")]
