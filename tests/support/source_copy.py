"""An editable copy of the packages, for tests that extend Cinevox as the manual describes."""

import shutil
from importlib.util import find_spec

PACKAGES = ("cinevox", "cinevox_api", "cinevox_science", "cinevox_services", "cinevox_workers")


class SourceCopy:
    """Processes started with `environment` import the copy in `directory`."""

    def __init__(self, directory):
        self.directory = directory / "source"
        for package in PACKAGES:
            (location,) = find_spec(package).submodule_search_locations
            shutil.copytree(location, self.directory / package)
        self.environment = {"PYTHONPATH": str(self.directory)}

    def insert_before(self, path, marker, text):
        content = (self.directory / path).read_text()
        assert marker in content
        (self.directory / path).write_text(content.replace(marker, text + marker, 1))
