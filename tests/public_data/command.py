"""The command line of `python -m tests.public_data`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from tests.public_data.sources import DEFAULT_BASE_URL, DataSet, Downloader, SourceError
from tests.support.data import DATA_DIRECTORY


def build_data_set(data_set: DataSet, downloader: Downloader, output_directory: Path) -> None:
    """Create `output_directory / data_set.name` atomically, because tests treat it as complete."""
    contents = {
        name: downloader.read_file(source.origin, file)
        for source in data_set.sources
        for name, file in source.files.items()
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".staging-", dir=output_directory) as temporary_directory:
        # The subdirectory gets default permissions; the temporary directory has mode 0o700.
        staging_directory = Path(temporary_directory) / data_set.name
        staging_directory.mkdir()
        data_set.convert(contents, staging_directory)
        staging_directory.rename(output_directory / data_set.name)


def create_app(data_sets: list[DataSet]) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

    @app.command()
    def build_data_sets(
        output_directory: Annotated[
            Path,
            typer.Argument(
                envvar="CINEVOX_TEST_DATA",
                file_okay=False,
                help="Receives one subdirectory per data set, and the cache `.downloads`.",
            ),
        ] = DATA_DIRECTORY,
        mirror: Annotated[
            str,
            typer.Option(
                metavar="BASE_URL", help="A server that has BASE_URL/OWNER/REPOSITORY/COMMIT/PATH."
            ),
        ] = DEFAULT_BASE_URL,
    ) -> None:
        """Download, verify and convert the public test data.

        An existing data set is skipped. To rebuild one, delete its subdirectory.
        """
        downloader = Downloader(mirror, output_directory / ".downloads")
        failed_names = []
        for data_set in data_sets:
            typer.echo(data_set.name)
            for source in data_set.sources:
                typer.echo(f"  {source.credit}\n    From: {source.origin.name}")
                typer.echo(f"    License: {source.license}")
            if (data_set_directory := output_directory / data_set.name).is_dir():
                typer.echo(f"  Skipped: {data_set_directory} exists.")
                continue
            try:
                build_data_set(data_set, downloader, output_directory)
            except (SourceError, OSError) as error:
                typer.echo(f"  Error: {error}", err=True)
                failed_names.append(data_set.name)
            else:
                typer.echo(f"  Created {data_set_directory}.")
        if failed_names:
            typer.echo(
                f"{len(failed_names)} of {len(data_sets)} data sets failed: "
                f"{', '.join(failed_names)}. Run the command again to retry them.",
                err=True,
            )
            raise typer.Exit(1)

    return app
