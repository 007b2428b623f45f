"""Make an animation of all agents: `python docs/images/zoo_gif.py`. It needs the program gifsicle.

Each agent of logs/zoo plays the test levels 1000, 1001 and so on, until the time is up.
"""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image, ImageDraw, ImageFont

from train_procgen.render import main as render

ZOO = Path(__file__).parents[2] / "logs" / "zoo"
OUTPUT = Path(__file__).with_name("zoo.gif")
STEPS, FIRST_LEVEL = 120, 1000
COLUMNS, SIDE, CAPTION, GAP = 8, 104, 16, 2  # all but the first are in pixels


def play(run: Path) -> list[Image.Image]:
    """Return one picture for each step."""
    pictures: list[Image.Image] = []
    level = FIRST_LEVEL
    while left := STEPS - len(pictures):
        with TemporaryDirectory() as folder:
            render(
                [
                    str(run),
                    "--plain",
                    f"--level={level}",
                    f"--max_steps={left}",
                    f"--frames={folder}",
                ]
            )
            files = sorted(Path(folder).iterdir())
            pictures += [Image.open(file).resize((SIDE, SIDE)) for file in files]
        level += 1
    return pictures


def main() -> None:
    runs = sorted(ZOO.iterdir())
    width, height = SIDE + GAP, SIDE + CAPTION
    size = (COLUMNS * width - GAP, len(runs) // COLUMNS * height)
    frames = [Image.new("RGB", size) for _ in range(STEPS)]
    font = ImageFont.load_default(12)
    for cell, run in enumerate(runs):
        x, y = cell % COLUMNS * width, cell // COLUMNS * height
        for frame, picture in zip(frames, play(run), strict=True):
            ImageDraw.Draw(frame).text(
                (x + SIDE / 2, y + CAPTION / 2), run.name, font=font, anchor="mm"
            )
            frame.paste(picture, (x, y + CAPTION))

    # With one palette for all frames, the GIF stores only the pixels that change.
    sheet = Image.new("RGB", (size[0], size[1] * STEPS))
    for step, frame in enumerate(frames):
        sheet.paste(frame, (0, step * size[1]))
    palette = sheet.quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=10_000)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(OUTPUT, save_all=True, append_images=rest, duration=70, loop=0)
    subprocess.run(["gifsicle", "--batch", "-O3", "--lossy=30", OUTPUT], check=True)


if __name__ == "__main__":
    main()
