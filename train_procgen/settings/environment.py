"""The options that choose a game and its levels."""

from dataclasses import dataclass, fields, replace

from train_procgen.errors import UsageError
from train_procgen.settings import games
from train_procgen.settings.kinds import Choice, Truth, Whole
from train_procgen.settings.options import Options, Scope, option
from train_procgen.settings.user_code import GameName, is_gymnasium_id

LEVEL = Whole(0, games.LEVEL_LIMIT - 1)
# Generated assets use up some of a level's random numbers. The other options only change its looks.
_SHAPE_LEVELS = ("distribution_mode", "use_generated_assets", "use_sequential_levels")
OF_ANY_GAME = ("env_name", "num_levels", "start_level")


@dataclass(frozen=True, kw_only=True)
class EnvConfig(Options):
    """The game."""

    env_name: str = option(
        "coinrun",
        GameName(),
        f"one or more of {', '.join(games.GAMES)}; or a Gymnasium id such as CartPole-v1",
        scope=Scope.RUN,
    )
    distribution_mode: str = option("hard", Choice(tuple(games.GAMES_BY_MODE)), "level difficulty")
    num_levels: int = option(
        0, Whole(0, games.LEVEL_LIMIT), "the number of training levels; 0 is unlimited"
    )
    start_level: int = option(0, LEVEL, "the seed of the first level")
    paint_vel_info: bool = option(False, Truth(), "paint the agent's velocity into the frame")
    use_backgrounds: bool = option(True, Truth(), "draw backgrounds rather than black")
    restrict_themes: bool = option(False, Truth(), "use one theme per game")
    use_monochrome_assets: bool = option(False, Truth(), "draw plain rectangles for sprites")
    use_generated_assets: bool = option(False, Truth(), "draw randomly generated sprites")
    center_agent: bool = option(True, Truth(), "centre the view on the agent")
    use_sequential_levels: bool = option(
        False, Truth(), "continue an episode with a new level after each win"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_procgen:
            for game in self.games:
                self._check_game(game)
        else:
            self._refuse_procgens_options()
        if self.distribution_mode == "exploration":
            self._check_exploration()
        if self.start_level + self.num_levels > games.LEVEL_LIMIT:
            raise UsageError(
                f"--start_level {self.start_level} with --num_levels {self.num_levels} overflows "
                f"Procgen's level seeds: their sum may be at most {games.LEVEL_LIMIT}"
            )

    def _refuse_procgens_options(self) -> None:
        for field in fields(EnvConfig):
            if field.name not in OF_ANY_GAME and getattr(self, field.name) != field.default:
                raise UsageError(
                    f"--{field.name} {getattr(self, field.name)} is an option of Procgen, and "
                    f"{self.env_name} is a Gymnasium environment"
                )

    def _check_game(self, game: str) -> None:
        modes = [mode for mode, offered in games.GAMES_BY_MODE.items() if game in offered]
        if self.distribution_mode not in modes:
            raise UsageError(
                f"--distribution_mode {self.distribution_mode} is not a mode of {game}: "
                f"use one of {', '.join(modes)}"
            )

    def _check_exploration(self) -> None:
        if len(self.games) > 1:
            raise UsageError(
                f"--env_name {self.env_name} is not allowed in exploration mode: name one game"
            )
        for name in ("num_levels", "start_level"):
            if value := getattr(self, name):
                raise UsageError(
                    f"--{name} {value} is not allowed in exploration mode, which plays one fixed "
                    "level: use 0, or --distribution_mode hard"
                )

    @property
    def is_procgen(self) -> bool:
        return not is_gymnasium_id(self.env_name)

    @property
    def title(self) -> str:
        return f"{self.env_name}, {self.distribution_mode}" if self.is_procgen else self.env_name

    @property
    def levels_in_words(self) -> str:
        if not self.num_levels and self.distribution_mode != "exploration":
            return "unlimited"
        first, last = self.levels[0], self.levels[-1]
        return f"{first} to {last}" if last > first else str(first)

    @property
    def games(self) -> list[str]:
        return self.env_name.split(",")

    @property
    def levels(self) -> range:
        """The seeds that episodes are drawn from. Unlimited levels ignore `start_level`."""
        if self.distribution_mode == "exploration":
            level = games.EXPLORATION_LEVELS[self.env_name]
            return range(level, level + 1)
        if self.num_levels == 0:
            return range(games.LEVEL_LIMIT)
        return range(self.start_level, self.start_level + self.num_levels)

    def changes_levels_of(self, other: "EnvConfig") -> bool:
        """Whether a seed may lead to other levels here than it does with the `other` options."""
        ours, theirs = self.on_levels(0, 0), other.on_levels(0, 0)
        return any(getattr(ours, name) != getattr(theirs, name) for name in _SHAPE_LEVELS)

    def on_levels(self, start_level: int, num_levels: int) -> "EnvConfig":
        """The same game on other levels. Exploration mode is one level of hard mode."""
        mode = "hard" if self.distribution_mode == "exploration" else self.distribution_mode
        env = EnvConfig.pick(vars(self))
        return replace(env, distribution_mode=mode, start_level=start_level, num_levels=num_levels)
