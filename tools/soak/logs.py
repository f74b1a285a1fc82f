"""Keeps the live logs short, since the lab reads a whole log while it waits for a start."""


def rotate(path):
    if path.exists():
        path.rename(f"{path}.{len(_earlier(path)):05}")


def whole(path):
    """With all that was rotated away."""
    parts = [*_earlier(path), path]
    return "".join(part.read_text(errors="replace") for part in parts if part.exists())


def _earlier(path):
    return sorted(path.parent.glob(f"{path.name}.*"))
