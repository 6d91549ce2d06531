"""The `cinevox` command in the test's process, which saves the imports of a new one."""

from typer.testing import CliRunner

from cinevox.cli import app


def invoke_command(*arguments, server=None, exit_code=0):
    environment = {"CINEVOX_URL": server and server.url, "CINEVOX_API_KEY": server and server.key}
    result = CliRunner(env=environment).invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.stderr
    return result
