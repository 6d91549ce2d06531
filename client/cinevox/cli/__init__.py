"""The `cinevox` command. Its modules import numpy and httpx lazily, to keep start-up fast."""

import typer

from cinevox.cli import analyses, resources, servers, studies
from cinevox.cli.output import exit_on_error
from cinevox.installation import require_server

app = typer.Typer(
    help="Voxel-wise encoding models of fMRI responses to video.",
    epilog="Commands use the server at CINEVOX_URL, or a local `cinevox serve`. Exit codes: 0 "
    "success, 1 job failed, 2 usage error, 3 rejected, 4 server unavailable, 5 no valid key.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (studies, resources, analyses, servers):
    app.add_typer(module.app)


@app.callback()
def check_installation(context: typer.Context) -> None:
    server_commands = (command.name for command in servers.app.registered_commands)
    if context.invoked_subcommand in ("demo", *server_commands):
        with exit_on_error():
            require_server()
