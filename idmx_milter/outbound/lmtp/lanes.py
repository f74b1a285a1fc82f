"""The links by which Postfix reaches the LMTP socket."""

from pathlib import Path

from idmx_milter.postfix import names


def make_lanes(queue_directory: Path) -> None:
    lanes = [queue_directory / names.lane(number) for number in range(names.LANE_COUNT)]
    lanes[0].parent.mkdir(exist_ok=True)
    lanes[0].parent.chmod(0o755)
    for lane in lanes:
        if not lane.is_symlink():
            lane.symlink_to(Path("..") / Path(names.LMTP_SOCKET).name)
