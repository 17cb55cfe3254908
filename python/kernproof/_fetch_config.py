"""Downloads the config of a model with the hub's own client, and prints its path.

python3 -m kernproof._fetch_config OWNER/MODEL REVISION
"""

import contextlib
import sys

NO_CLIENT = 3
# Older checkpoints describe their quantization in one of these.
SIDE_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


def main(repository: str, revision: str) -> None:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import EntryNotFoundError
    except ImportError:
        sys.exit(NO_CLIENT)
    try:
        path = hf_hub_download(repository, "config.json", revision=revision)
        for name in SIDE_FILES:
            with contextlib.suppress(EntryNotFoundError):
                hf_hub_download(repository, name, revision=revision)
    except Exception as error:
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
    sys.stdout.buffer.write(path.encode() + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
