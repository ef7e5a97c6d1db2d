"""`fedrac maps`: download street maps, and draw them."""

import os
import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedrac.core.errors import BadInput, nearest
from fedrac.core.files import cache_folder, numbered, write_atomic
from fedrac.core.terminal import escape_controls
from fedrac.envs.driving.areas import HONG_KONG, parse_area
from fedrac.envs.driving.maps import CREDIT, fetched_maps_folder, find_maps, map_name

PUBLIC_SERVER = "https://overpass-api.de/api/interpreter"
PICTURE_FORMATS = ("png", "svg", "pdf")
SIDES = ("left", "right")
MAX_PANELS = 100

app = typer.Typer(help="Download and draw street maps for driving.", no_args_is_help=True)


@app.command()
def fetch(
    box: Annotated[
        str | None,
        typer.Option(metavar="SOUTH,WEST,NORTH,EAST", help="An area of your own, in degrees."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="What to call the map of --box.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save here, and not in the cache.")
    ] = None,
    server: Annotated[
        str, typer.Option(metavar="URL", help="An Overpass API server.")
    ] = PUBLIC_SERVER,
    force: Annotated[bool, typer.Option("--force", help="Replace maps that are there.")] = False,
) -> None:
    """Download the paper's ten areas of Hong Kong, or your own box, from OpenStreetMap.

    The paper names its areas without coordinates, so their boxes are fedrac's.
    """
    from fedrac.envs.driving.overpass import fetch_area

    if box is None:
        if name is not None:
            raise BadInput("--name names the map of --box. Give both, or neither.")
        areas = HONG_KONG
        folder = out or fetched_maps_folder()
    else:
        area = parse_area(box)
        areas = {_file_name(name or "box_" + "_".join(map(str, area))): area}
        # Kept apart from the paper's areas, or it would join the preset's population.
        folder = out or cache_folder("my-maps")

    for number, (area_name, area) in enumerate(areas.items(), start=1):
        path = folder / f"{area_name}.osm.gz"
        if path.exists() and not force:
            _tell(f"{number}/{len(areas)} {area_name} is there already; --force replaces it")
        else:
            _tell(f"{number}/{len(areas)} Fetching {area_name}")
            fetch_area(area, path, server, _tell)
        typer.echo(path)
    setting = "" if box is None and out is None else f" --set {_maps_setting(folder)}"
    _tell(f"{CREDIT}, under the ODbL: https://www.openstreetmap.org/copyright")
    _tell(f"Next: fedrac train hong-kong{setting}")


@app.command()
def show(
    maps: Annotated[
        Path | None,
        typer.Argument(help="A folder of maps, or one map. Left out: the paper's areas."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The picture: .png, .svg or .pdf.",
            show_default="maps.png, or maps-2.png if that exists",
        ),
    ] = None,
    side: Annotated[
        str, typer.Option(metavar="left|right", help="The side of the road that cars keep to.")
    ] = "left",
) -> None:
    """Draw the roads that cars will drive, every map on one sheet."""
    out = out or _unused_picture()
    file_format = out.suffix.lower().removeprefix(".")
    if file_format not in PICTURE_FORMATS:
        raise BadInput(f"--out {out}: the name must end in .png, .svg or .pdf.")
    if side not in SIDES:
        raise BadInput(f"--side {side} is no side of the road. {nearest(side, SIDES)}")
    paths = [maps] if maps and maps.is_file() else find_maps(maps)
    if len(paths) > MAX_PANELS:
        raise BadInput(f"{maps} holds {len(paths)} maps, and a sheet has room for {MAX_PANELS}.")

    from fedrac.envs.driving.cache import checked_key

    for path in paths:  # before the slow imports and conversions
        checked_key(path)

    from fedrac.envs.driving.env import starting_places
    from fedrac.envs.driving.network import load_network
    from fedrac.envs.driving.pictures import draw_overview

    networks = []
    for number, path in enumerate(paths, start=1):
        network = load_network(path, side)
        networks.append((map_name(path), network))
        typer.echo(
            f"{number}. {escape_controls(map_name(path))}: {len(network.lengths)} edges, "
            f"{sum(network.lengths.values()) / 1000:.1f} km, "
            f"room for {len(starting_places(network))} cars"
        )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(out, draw_overview(networks, file_format))
    except OSError as error:
        raise BadInput(f"--out {out}: {error.strerror}.") from error
    _tell(f"Wrote {out}")


def _unused_picture() -> Path:
    """Return maps.png, or maps-2.png and so on. Only a file that the user names is replaced."""
    names = (f"{stem}.png" for stem in numbered("maps"))
    return next(Path(name) for name in names if not os.path.lexists(name))


def _file_name(name: str) -> str:
    if name.startswith(".") or len(name) > 60 or re.search(r'[\\/:*?"<>|\x00-\x1f]', name):
        raise BadInput(f"--name {name!r} cannot name a file. Use up to 60 letters and digits.")
    return name


def _maps_setting(folder: Path) -> str:
    return shlex.quote(f"population.maps={folder}")


def _tell(message: str) -> None:
    typer.echo(escape_controls(message), err=True)
