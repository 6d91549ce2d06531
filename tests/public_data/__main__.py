from tests.public_data.command import create_app
from tests.public_data.manifest import DATA_SETS

create_app(DATA_SETS)(prog_name="python -m tests.public_data")
