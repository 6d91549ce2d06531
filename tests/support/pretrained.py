"""The pretrained models that tests load. Running this module downloads the missing ones.

`make test` does so before pytest starts, so that no download counts toward a test's timeout.
"""

from concurrent.futures import ThreadPoolExecutor

from cinevox_science.features.networks.vgg16 import Vgg16
from cinevox_science.features.transformers.hub import download_file, open_repository, parse_variant

TIMM_REPOSITORIES = (Vgg16.source, "timm/resnet18.a1_in1k", "timm/vit_small_patch14_dinov2.lvd142m")
TRANSFORMERS_REPOSITORIES = (
    "facebook/dinov2-small",
    "openai/whisper-tiny",
    "distilbert/distilgpt2",
)


def download_model(variant):
    """`variant` is OWNER/NAME[@REVISION]."""
    if variant in TIMM_REPOSITORIES:
        repository_id, revision = parse_variant(variant)
        download_file(repository_id, "model.safetensors", revision)
    else:
        open_repository(variant).download()


if __name__ == "__main__":
    with ThreadPoolExecutor() as executor:
        list(executor.map(download_model, (*TIMM_REPOSITORIES, *TRANSFORMERS_REPOSITORIES)))
