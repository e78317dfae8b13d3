"""What takes the place of upstream's config classes, and of the packages that are not installed."""

import copy
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, ClassVar, NoReturn


class StandInUsed(RuntimeError):
    """Code relied on something that is only a stand-in. Guessing its result could give a wrong answer."""


class Config:
    """A config with its class's defaults and no validation. It reads as an object or, as verl's do, as a mapping."""

    _defaults: ClassVar[Mapping[str, Any]] = {}
    _nested: ClassVar[Mapping[str, Callable[[], Any]]] = {}

    def __init__(self, **values: Any) -> None:
        plain = {
            name: copy.copy(item) if isinstance(item, dict | list) else item for name, item in self._defaults.items()
        }
        self.__dict__.update(plain, **values)

    def __getattr__(self, name: str) -> Any:
        if name not in self._nested:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self.__dict__.setdefault(name, self._nested[name]())

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __contains__(self, name: str) -> bool:
        return hasattr(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)

    def model_dump(self) -> dict[str, Any]:
        return dict(self.__dict__)


def config_class(
    name: str,
    defaults: Mapping[str, Any],
    nested: Mapping[str, Callable[[], Any]] | None = None,
    bases: tuple[type, ...] = (),
) -> type[Config]:
    return type(name, bases or (Config,), {"_defaults": defaults, "_nested": nested or {}})


class _Absent(type):
    """A real class, so that `A | B` and isinstance work, which refuses to be called or tested."""

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise StandInUsed(f"{cls.__name__} is used, and is only a stand-in here. Install its package to check this.")

    def __bool__(cls) -> bool:
        cls()

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return absent(f"{cls.__name__}.{name}")


def absent(name: str) -> type:
    return _Absent(name, (), {})


class AbsentModule(ModuleType):
    """A package that is not installed. Each name in it is a class of its own."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.__dict__.setdefault(name, absent(f"{self.__name__}.{name}"))
