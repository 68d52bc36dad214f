"""The one door for stored data: each module turns an old document into a complete, current one.

Nothing outside this package knows that there were other formats. Where a stored model needs old
behaviour, its migration writes that as an ordinary setting. Importing this does not import torch.
"""

from ..errors import InputError


def require_format(source: object, found: object, supported: int) -> int:
    """Refuse stored data that this release cannot read whole."""
    if isinstance(found, bool) or not isinstance(found, int) or found < 1:
        raise InputError(f"{source} has no valid format version: it is damaged, or not ours.")
    if found > supported:
        raise InputError(
            f"{source} has format {found}, newer than the {supported} that this release reads. "
            "Upgrade pyro-vcl."
        )
    return found
