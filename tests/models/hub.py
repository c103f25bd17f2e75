"""A folder in the place of the Hugging Face hub."""

import shutil

import huggingface_hub
from huggingface_hub.utils import are_progress_bars_disabled, filter_repo_objects


def serve_as_hub(monkeypatch, repository, cache):
    """Downloads copy from `repository` to `cache`. Gives a list of whether each would have shown its progress."""
    shown = []

    def download(_, **patterns):
        shown.append(not are_progress_bars_disabled())
        cache.mkdir(exist_ok=True)
        for name in filter_repo_objects([path.name for path in repository.iterdir()], **patterns):
            shutil.copy(repository / name, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return shown
