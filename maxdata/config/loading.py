"""Merges base.yml, the user's files, the model file, overrides and M_ variables into a Config."""

import dataclasses
import difflib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pydantic
import yaml

from maxdata.config import maxtext
from maxdata.config.checks import check_across_sections
from maxdata.config.mixture import SourceConfig, StageConfig, given_settings
from maxdata.config.paths import resolve_paths
from maxdata.config.schema import KEYS, SECTIONS, Config
from maxdata.config.values import Raw, canonical, for_type, read_yaml, unquoted
from maxdata.credentials import ALIKE, without_secrets
from maxdata.errors import ConfigError
from maxdata.log import logger
from maxdata.storage import Access, configure

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has the configs inside the package, a checkout beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_ENTRY_TYPES = {"sources": SourceConfig, "mixture_stages": StageConfig}


@dataclasses.dataclass(frozen=True)
class _Setting:
    raw: Raw
    origin: str
    folder: Path  # Where a relative path starts.
    secrets: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def is_shipped(self) -> bool:
        return self.origin.startswith(str(SHIPPED))

    @property
    def rank(self) -> int:
        return 0 if self.is_shipped else 1 if ", line " in self.origin else 2


Settings = dict[str, _Setting]


def load_config(path: str | os.PathLike[str] = "base.yml", *overrides: str) -> Config:
    """Loads a YAML file, or a shipped config by name, and applies `key=value` overrides.

    Raises ConfigError, which lists every mistake found.
    """
    from_files = _read_with_parents(SHIPPED / "base.yml", ()) | _read_with_parents(_find(path, Path.cwd()), ())
    from_arguments, from_environment = _read_overrides(overrides), _read_environment()
    for key in from_arguments.keys() & from_environment.keys():
        raise ConfigError(f"{key} is set both on the command line and by M_{key.upper()}. Keep one of them.")
    explicit = from_arguments | from_environment
    return _validate(from_files | _read_model(from_files | explicit, explicit) | explicit)


def to_yaml(config: Config) -> str:
    """Every key with its resolved value, as a file that `load_config` reads back."""
    values = {key: getattr(config, key) for key, field in KEYS.items() if field.repr}
    values |= {key: list(map(given_settings, values[key])) for key in _ENTRY_TYPES}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _find(name: str | os.PathLike[str], folder: Path, child: Path | None = None) -> Path:
    path = folder / os.path.expanduser(name)
    for candidate in (path, SHIPPED / name, SHIPPED / f"{name}.yml"):
        if candidate.exists() and not candidate.is_dir() and candidate.absolute() != child:
            return candidate.absolute()
    shipped = ", ".join(sorted(file.name for file in SHIPPED.glob("*.yml")))
    raise ConfigError(f"There is no config {os.path.abspath(path)}. Give a YAML file, or one of: {shipped}.")


def _read_with_parents(path: Path, children: tuple[Path, ...]) -> Settings:
    if path.resolve() in children:
        raise ConfigError(f"base_config goes round in a circle: {' -> '.join(map(str, (*children, path)))}.")
    folder = Path.cwd() if path.is_relative_to(SHIPPED) else path.parent
    settings = _collect((key, _Setting(raw, f"{path}, line {line}", folder)) for key, raw, line in read_yaml(path))
    parent = settings.pop("base_config", None)
    if parent is None or not canonical(parent.raw):
        return settings
    return _read_with_parents(_find(str(parent.raw), path.parent, path), (*children, path.resolve())) | settings


def _read_overrides(overrides: Sequence[str]) -> Settings:
    for override in overrides:
        if "=" not in override:
            raise ConfigError(
                f"Expected key=value, but got {without_secrets(override)!r}. Put no spaces around the = sign."
            )
    pairs = (override.split("=", 1) for override in overrides)
    return _collect((key, _Setting(unquoted(text), "the command line", Path.cwd())) for key, text in pairs)


def _read_environment() -> Settings:
    variables = {name: text for name, text in os.environ.items() if name.startswith("M_")}
    return _collect((name[2:].lower(), _Setting(text, f"${name}", Path.cwd())) for name, text in variables.items())


def _collect(entries: Iterable[tuple[str, _Setting]]) -> Settings:
    settings: Settings = {}
    for written, setting in entries:
        key = maxtext.RENAMED.get(written, written)
        setting = dataclasses.replace(setting, raw=_without_secrets(setting.raw, setting.secrets))
        if key in settings and canonical(settings[key].raw) != canonical(setting.raw):
            logger.warning(f"{key} is given twice ({setting.origin}); the last value wins: {_shown(key, setting)}")
        settings[key] = setting
    return settings


def _without_secrets(raw: Raw, found: dict[str, str]) -> Raw:
    if isinstance(raw, dict):
        return {name: _without_secrets(value, found) for name, value in raw.items()}
    if not isinstance(raw, str):
        return [_without_secrets(item, found) for item in raw]
    own: dict[str, str] = {}
    text = without_secrets(raw, own)
    _add_secrets(own, found)
    return text


def _add_secrets(secrets: dict[str, str], found: dict[str, str]) -> None:
    for address, secret in secrets.items():
        if found.setdefault(address, secret) != secret:
            raise ConfigError(ALIKE.format(address.rstrip("?")))


def _read_model(settings: Settings, explicit: Settings) -> Settings:
    """The model file beats the user's YAML, and overrides may not differ from it, unless that is asked for."""
    name = settings["model_name"].raw if "model_name" in settings else "default"
    if name == "default" or not canonical(name):
        return {}
    files = {file.stem: file for file in (SHIPPED / "models").glob("*.yml")}
    if str(name) not in files:
        raise ConfigError(
            f"model_name={name} is not a model that maxdata has. Choose one of {', '.join(sorted(files))}, "
            "or leave it out and give the shape with base_emb_dim and the like."
        )
    model = _read_with_parents(files[str(name)], ())
    may_differ = "override_model_config" in settings and canonical(settings["override_model_config"].raw)
    for key in sorted(model.keys() & settings.keys()):
        if settings[key].is_shipped or canonical(settings[key].raw) == canonical(model[key].raw):
            continue
        conflict = f"{_shown(key, settings[key])} disagrees with model_name={name}, which has {model[key].raw}."
        if may_differ:
            del model[key]
        elif key in explicit:
            raise ConfigError(f"{conflict} Add override_model_config=true if you mean it.")
        else:
            logger.warning(f"{conflict} The model wins, unless override_model_config=true.")
    return model


def _validate(settings: Settings) -> Config:
    values: dict[str, Any] = {}
    mistakes = []
    for key, setting in settings.items():
        try:
            if key in KEYS:
                values[key] = for_type(maxtext.translate_value(key, setting.raw), KEYS[key].annotation)
            elif key in maxtext.foreign_keys():
                maxtext.check_foreign(key, setting.raw)
            else:
                raise ConfigError(_unknown_key(key, setting))
        except ConfigError as error:
            mistakes.append(str(error))

    values["model_name"] = values.get("model_name") or "default"
    values["run_name"] = values.get("run_name") or os.environ.get("JOBSET_NAME") or values["model_name"]
    values["base_output_directory"] = values.get("base_output_directory") or KEYS["base_output_directory"].default
    secrets: dict[str, str] = {}
    for setting in settings.values():
        _add_secrets(setting.secrets, secrets)
    values["secrets"] = tuple(secrets.items())
    configure(Access(secrets=secrets))
    values |= _overruled_source_keys(values, settings)
    values |= resolve_paths(values, lambda key: settings[key].folder if key in settings else Path.cwd())

    sections: dict[str, Any] = {}
    for name, section in SECTIONS.items():
        try:
            sections[name] = section.model_validate(values)
        except pydantic.ValidationError as error:
            mistakes += [_explain(detail, settings) for detail in error.errors()]
    if mistakes:
        raise ConfigError("\n".join(dict.fromkeys(mistakes)))
    data = sections["data"]
    sections["data"] = data.model_copy(update={"train_sources": data.sources or data.train_sources})
    configure(data.access)
    given = {key for key, setting in settings.items() if not setting.is_shipped and canonical(setting.raw)}
    return check_across_sections(Config(**sections), given)


def _overruled_source_keys(values: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """`sources` and the short forms exclude each other. The command line beats a file."""
    short_forms = [key for key in ("grain_train_files", "grain_train_mixture_config_path") if values.get(key)]
    if not values.get("sources") or not short_forms:
        return {}
    rival = max(short_forms, key=lambda key: settings[key].rank)
    if settings[rival].rank == settings["sources"].rank:
        raise ConfigError(f"sources and {rival} are both set. Keep one of them.")
    return {"sources": ()} if settings[rival].rank > settings["sources"].rank else dict.fromkeys(short_forms, "")


def _unknown_key(key: str, setting: _Setting) -> str:
    # Our own keys come first: MaxText has so many that one of them is often nearer by chance.
    for candidates, cutoff in ((KEYS, 0.8), (maxtext.foreign_keys(), 0.85), (KEYS, 0.5)):
        for nearest in difflib.get_close_matches(key.lower(), list(candidates), 1, cutoff):
            return f"Unknown key {key} ({setting.origin}). Did you mean {nearest}?"
    return f"Unknown key {key} ({setting.origin}). `maxdata train --help` lists the keys."


def _explain(detail: Any, settings: Settings) -> str:
    reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    reason = reason.split(", unable to")[0].replace("valid tuple", "list, such as [a,b]")
    reason = reason.replace("a valid boolean", "true or false")
    key = detail["loc"][0] if detail["loc"] else None
    if key in _ENTRY_TYPES and key in settings and len(detail["loc"]) > 1:
        _, entry, *field = detail["loc"]
        names = ", ".join(field.name for field in dataclasses.fields(_ENTRY_TYPES[key]))
        if detail["type"] in ("unexpected_keyword_argument", "dataclass_type"):
            reason = f"an entry's settings are {names}"
        return f"{key} ({settings[key].origin}), {', '.join([f'entry {entry + 1}', *map(str, field)])}: {reason}."
    return f"{_shown(key, settings[key])} ({settings[key].origin}): {reason}." if key in settings else f"{reason}."


def _shown(key: str, setting: _Setting) -> str:
    return key if key in KEYS and not KEYS[key].repr else f"{key}={setting.raw}"
