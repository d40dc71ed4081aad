"""Build self-contained HTML pages: the frame, the style sheet and a few elements.

Pages show text from users' data. So they have no script, and every value is escaped unless it is already `Markup`.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from markupsafe import Markup

from cachepipe.errors import InputError
from cachepipe.runtime.logs import printable

_FRAME = Markup("""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
{refresh}<title>{title}</title>
<style>{style}</style>
</head>
<body><main>
<header><p>cachepipe · {kind}</p><h1>{title}</h1></header>
{body}
</main></body>
</html>
""")
_STYLE = Markup("""
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5d6878; --line: #dde2ea; --paper: #fff; --card: #f5f7fa;
  --first: #2563c9; --second: #c2570c; --good: #0b7a53; --bad: #c0262d; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6eaf0; --soft: #9aa6b6; --line: #303846; --paper: #14181f;
  --card: #1c222c; --first: #6ea4ff; --second: #ffa05c; --good: #4cd3a0; --bad: #ff7b80; } }
* { box-sizing: border-box; }
body { margin: 0; background: var(--paper); color: var(--ink); font: 15px/1.5 system-ui, sans-serif; }
main { max-width: 1080px; margin: auto; padding: 28px 16px 120px; overflow-wrap: anywhere; }
header p, .note, th, figcaption, .tiles dt { color: var(--soft); font-weight: 400; }
header p { margin: 0; } h1 { margin: 0 0 20px; font-size: 26px; } h2 { margin: 32px 0 8px; font-size: 18px; }
h3 { margin: 20px 0 6px; font-size: 14px; color: var(--soft); font-weight: 400; }
.tiles, .grid { display: grid; gap: 12px; margin: 0; }
.tiles { grid-template-columns: repeat(auto-fit, minmax(140px, 1fr)); }
.grid { grid-template-columns: repeat(auto-fit, minmax(min(300px, 100%), 1fr)); }
.tiles div, figure, .text { background: var(--card); border-radius: 8px; padding: 12px; margin: 0; }
.tiles dd { margin: 0; font-size: 21px; font-weight: 600; }
.good { color: var(--good); } .bad { color: var(--bad); }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: 6px 12px 6px 0; border-bottom: 1px solid var(--line); }
th { overflow-wrap: normal; }
progress { width: 100%; height: 18px; }
svg { display: block; width: 100%; max-width: 520px; } svg text { fill: var(--soft); font-size: 11px; }
svg .rule { stroke: var(--line); } svg rect { fill: var(--first); }
svg polyline { fill: none; stroke: currentColor; stroke-width: 1.6; } svg circle { fill: currentColor; }
.series0 { color: var(--first); } .series1 { color: var(--second); }
.text { font: 13px/1.8 ui-monospace, monospace; white-space: pre-wrap; }
.pictures { display: flex; flex-wrap: wrap; gap: 8px; align-items: start; margin: 0 0 8px; }
.pictures img { max-width: 100%; border: 1px solid var(--line); border-radius: 4px; }
.unlearned { color: var(--soft); }
.learned { border-bottom: 2px solid var(--first);
  background: color-mix(in srgb, var(--first) calc(var(--confidence) * 45%), transparent); }
.scored { background: color-mix(in srgb, var(--bad) calc(var(--loss) * 55%), transparent); }
.learned:hover, .scored:hover { outline: 1px solid var(--ink); }
.wide { overflow-x: auto; } .wide td { white-space: nowrap; } .wide th { min-width: 7em; overflow-wrap: anywhere; }
.guesses { margin-top: 6px; font: 13px/1.5 ui-monospace, monospace; } .guesses td { white-space: pre; }
[data-guesses]:hover::after { content: attr(data-guesses); position: fixed; left: 50%; bottom: 16px;
  transform: translateX(-50%); width: max-content; max-width: 92vw; padding: 8px 14px; border-radius: 8px;
  background: var(--ink); color: var(--paper); pointer-events: none; }
""")


def page(kind: str, title: str, parts: Iterable[Markup], *, refresh: bool = False) -> str:
    """Return a whole HTML page with `parts` as its body. With `refresh`, it reloads itself every 15 seconds."""
    reload = Markup('<meta http-equiv="refresh" content="15">\n') if refresh else ""
    return printable(_FRAME.format(kind=kind, title=title, style=_STYLE, refresh=reload, body=Markup("\n").join(parts)))


def pictures(thumbnails: Sequence[str]) -> list[Markup]:
    """Return a row of images, or nothing if there are none. The page's policy loads only `data:` URLs."""
    images = [Markup('<img src="{}" alt="Image {}">').format(url, number) for number, url in enumerate(thumbnails, 1)]
    return [tag("div", *images, class_="pictures")] if images else []


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """Return an HTML or SVG element, with its children and attributes escaped.

    The keyword `class_` becomes class, and `data_x` becomes data-x. An attribute that is None is left out.
    """
    pairs = (
        Markup(' {}="{}"').format(key.rstrip("_").replace("_", "-"), value)
        for key, value in attributes.items()
        if value is not None
    )
    return Markup("<{0}{1}>{2}</{0}>").format(name, Markup().join(pairs), Markup().join(children))  # type: ignore[arg-type]


def tiles(values: Mapping[str, object]) -> Markup:
    """Return a grid of labelled headline numbers. A value of None is left out."""
    cells = (tag("div", tag("dt", name), tag("dd", value)) for name, value in values.items() if value is not None)
    return tag("dl", *cells, class_="tiles")


def columns(lines: Sequence[Sequence[object]]) -> Markup:
    """Return a table that scrolls sideways if it must. The first line, and each line's first cell, are headings."""
    header, *rows = lines
    body = (tag("tr", tag("th", name), *(tag("td", cell) for cell in cells)) for name, *cells in rows)
    return tag("div", tag("table", tag("tr", *(tag("th", name) for name in header)), *body), class_="wide")


def table(rows: Mapping[str, object], header: Iterable[str] = ()) -> Markup:
    """Return a table with a row for each name. A tuple fills several cells, and a value of None is left out."""
    header_cells = [tag("th", name) for name in header]
    lines = [tag("tr", *header_cells)] if header_cells else []
    for name, value in rows.items():
        if value is not None:
            values = value if isinstance(value, tuple) else (value,)
            lines.append(tag("tr", tag("th", name), *(tag("td", each) for each in values)))
    return tag("table", *lines)


def page_path(name: str) -> Path:
    """Check the value of `--html`, and make its folder.

    Refuses to overwrite another kind of file, and refuses a flag that was taken for the file's name.
    """
    path = Path(name).expanduser()
    is_html = path.suffix.lower() in (".html", ".htm")
    if path.is_dir() or ((path.exists() or path.name.startswith("-")) and not is_html):
        raise InputError(f"--html {path}: give a file name that ends in .html.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
