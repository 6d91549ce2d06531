"""`cinevox download-weights`: fill the cache under `HF_HOME` for the networks in the arguments."""

import sys

from huggingface_hub import constants

from cinevox_science.errors import InputError
from cinevox_science.features import registry
from cinevox_science.features.policy import RepositoryPolicy
from cinevox_services.settings import load_settings_or_exit


def main(names: list[str]) -> int:
    """Return 1 if any network failed. The others are still downloaded."""
    settings, exit_code = load_settings_or_exit(), 0
    policy = RepositoryPolicy(settings.allowed_repositories, settings.max_model_bytes)
    for name in names:
        try:
            print(registry.download_weights(name, policy), flush=True)
        except InputError as error:
            print(error, file=sys.stderr)
            exit_code = 1
    print(f"The cache is {constants.HF_HUB_CACHE}.", file=sys.stderr)
    return exit_code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
