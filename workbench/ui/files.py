"""The toolbar's Save and Load."""

from pathlib import Path

from workbench.config import Config
from workbench.ui.page import Page


class ConfigFiles:
    def __init__(self, page: Page) -> None:
        self._page = page
        #: What this workbench last wrote to each file, or read from it.
        self._own: dict[Path, Config] = {}

    @property
    def path(self) -> Path:
        return Path(self._page.options["path"]).expanduser()

    def save(self, config: Config, *, is_confirmed: bool) -> None:
        """It asks before it replaces a config from elsewhere, and replaces nothing else."""
        path = self.path
        if path.exists() and self._held() not in (config, self._own.get(path)) and not is_confirmed:
            text = f"{path} holds a config that this workbench did not write."
            self._page.prompt = {"text": text, "label": "Replace it", "command": "replace"}
            return
        config.save(path)
        self._own[path] = config
        self._page.say(f"Saved the config as {path}.")

    def load(self) -> Config:
        self._own[self.path] = config = Config.load(self.path)
        return config

    def _held(self) -> Config:
        try:
            return Config.load(self.path)
        except (TypeError, ValueError):
            problem = f"{self.path} exists and is not a config, so it is not overwritten"
            raise FileExistsError(problem) from None
