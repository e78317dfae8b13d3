"""Applies the rules to a config, and gathers every finding."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from parity_cli.preflight.configs import Config
from parity_cli.preflight.document import Key, Undecided, dotted, kind
from parity_cli.preflight.evaluation import Evaluation, Scope
from parity_cli.preflight.expressions import Expression, Template
from parity_cli.preflight.findings import Finding, false_condition, undecided
from parity_cli.preflight.manifests import CONFIG, Manifest, config_key
from parity_cli.preflight.operations import WrongType, need
from parity_cli.preflight.paths import Breach, locate, path_breaches, what_is_at
from parity_cli.preflight.rules import ManifestRule, PathRule, Rule, Rules, TableRule, ValueRule
from parity_cli.preflight.spelling import shown, spell
from parity_stubs.errors import ParityError, suggest

MAX_CHECKS = 100_000


@dataclass
class Outcome:
    """What a run saw. `keys` are the config's keys that were read, and `skipped` says why a rule did not apply."""

    root: Path
    applied: int = 0
    findings: list[Finding] = field(default_factory=list)
    keys: dict[Key, Any] = field(default_factory=dict)
    files: list[Mapping[str, Any]] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)


def apply_rules(rules: Rules, config: Config, mode: str | None) -> Outcome:
    """Apply the rules of `mode`, and those of every mode."""
    if mode is not None and mode not in rules.modes:
        choices = [name for name in rules.modes if name.startswith(mode)]
        advice = f"Choose from: {', '.join(choices)}." if len(choices) > 1 else suggest(mode, rules.modes)
        raise ParityError(f"{rules.path} has no mode {mode!r}. {advice}")
    outcome = Outcome(_root(rules.variables["root"]))
    variables = {**rules.variables, "root": str(outcome.root)}
    scope = Scope(config.effective, variables, {"config_file": str(config.path.absolute())})
    for label, rule in rules.rules.items():
        if rule.modes is None or mode in rule.modes:
            try:
                findings = _Application(label, rule, outcome).run(scope)
                outcome.findings += [replace(finding, rule=label, why=rule.why) for finding in findings]
            except ParityError as error:
                raise ParityError(f"{rules.path}, {label}: {error}") from None
    return outcome


def _root(text: Any) -> Path:
    if not isinstance(text, str) or not text or "\0" in text or not locate(text, Path.cwd()).is_dir():
        raise ParityError(f"The root must be a folder, and {spell(text)} is not. Give one with --var root=DIR.")
    return locate(text, Path.cwd()).resolve()


class _Stopped(Exception):
    """A rule can go no further, for the reason in `finding`."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


@dataclass(frozen=True)
class _Application:
    label: str
    rule: Rule
    outcome: Outcome

    def run(self, scope: Scope) -> Iterator[Finding]:
        """Yield the findings of the rule, for each of its items."""
        scopes = [scope]
        if self.rule.each:
            evaluation = Evaluation(scope)
            try:
                items = evaluation.items(self.rule.each)
            except Undecided as problem:
                yield undecided(f"a list at {self.rule.each.text}", problem, evaluation)
                return
            scopes = [replace(scope, item=key, names={**scope.names, "index": key[-1]}) for key in items]
            if not items:
                self.outcome.skipped[self.label] = f"{self.rule.each.text} is empty"
        for one in scopes:
            try:
                yield from self._run_once(one)
            except _Stopped as stopped:
                yield stopped.finding

    def _run_once(self, scope: Scope) -> Iterator[Finding]:
        if self.rule.when and (finding := self._judge(self.rule.when, Evaluation(scope), self.outcome.keys)):
            if finding.undecided:
                raise _Stopped(finding)
            where = f" for {dotted(scope.item)}" if scope.item else ""
            self.outcome.skipped.setdefault(self.label, f"`{self.rule.when.text}` is false{where}")
            return
        match self.rule:
            case ValueRule():
                for condition in self.rule.check:
                    self._count()
                    yield from filter(None, [self._judge(condition, Evaluation(scope), self.outcome.keys)])
            case PathRule():
                yield from self._path(self.rule, scope)
            case ManifestRule():
                yield from self._manifest(self.rule, scope)
            case TableRule():
                yield from self._table(self.rule, scope)

    def _count(self) -> None:
        self.outcome.applied += 1
        if self.outcome.applied > MAX_CHECKS:
            raise ParityError(f"The run takes more than the limit of {MAX_CHECKS:,} checks.")

    def _judge(self, condition: Expression, evaluation: Evaluation, keys: dict[Key, Any]) -> Finding | None:
        try:
            return None if evaluation.holds(condition) else false_condition(condition, evaluation)
        except Undecided as problem:
            if problem.key:
                keys.setdefault(problem.key, None)
            return undecided(condition, problem, evaluation)
        finally:
            keys.update(evaluation.keys)

    def _path(self, rule: PathRule, scope: Scope) -> Iterator[Finding]:
        self._count()
        path, key = self._fill(rule.path, scope, "a path")
        inside = self._fill(rule.inside, scope, "a path")[0] if rule.inside else None
        if breaches := list(path_breaches(rule, path, inside)):
            yield Finding(breaches, key, file=None if key else str(path))

    def _manifest(self, rule: ManifestRule, scope: Scope) -> Iterator[Finding]:
        self._count()
        path, key = self._fill(rule.path, scope, "a path")
        entry: dict[str, Any] = {
            "kind": "manifest",
            "path": str(path),
            "expected": [one.text for one in rule.check],
            "found": None,
        }
        self.outcome.files.append(entry)
        _need_file(path, key)
        try:
            manifest = Manifest(path, scope.document)
        except ParityError as error:
            found = str(error).replace(f"{path} ", "a file that ", 1).rstrip(".")
            raise _Stopped(Finding([Breach("a JSON manifest", found)], key, str(path))) from None
        inner = replace(scope, document=manifest, top="manifest", item=scope.item and CONFIG + scope.item)
        read: dict[Key, Any] = {}
        for condition in rule.check:
            self._count()
            if finding := self._judge(condition, Evaluation(inner), read):
                own = config_key(finding.key)
                yield replace(finding, key=own or key, file=str(path), field=None if own else finding.key)
        entry["found"] = {dotted(at): shown(manifest, at) for at in read}

    def _table(self, rule: TableRule, scope: Scope) -> Iterator[Finding]:
        from parity_cli.preflight.tables import TableFacts, check_table

        self._count()
        path, key = self._fill(rule.path, scope, "a path")
        rows = self._fill(rule.rows, scope, "a count")[0] if rule.rows else None
        expected = TableFacts(
            sha256=self._fill(rule.sha256, scope, "a sha256")[0] if rule.sha256 else None,
            rows=rows,
            distinct_keys=rows if rule.unique else None,
            true_count={name: self._fill(true, scope, "a count")[0] for name, true in rule.true_count.items()},
        )
        entry: dict[str, Any] = {"kind": "table", "path": str(path), "expected": asdict(expected), "found": None}
        self.outcome.files.append(entry)
        _need_file(path, key)
        found, breaches = check_table(path, expected, rule.unique or ())
        entry["found"] = asdict(found)
        if breaches:
            yield Finding(breaches, key, str(path))

    def _fill(self, template: Template, scope: Scope, wanted: str) -> tuple[Any, Key | None]:
        """Return a template's value, which must be `wanted`, and the first key that it read."""
        evaluation = Evaluation(scope)
        try:
            return self._convert(evaluation.fill(template), wanted), next(iter(evaluation.keys), None)
        except Undecided as problem:
            if problem.key is None and not evaluation.keys and not evaluation.environment:
                raise ParityError(f"{str(template)!r} must give {wanted}, and gives {problem}.") from None
            if problem.key:
                self.outcome.keys.setdefault(problem.key, None)
            raise _Stopped(undecided(wanted, problem, evaluation)) from None
        finally:
            self.outcome.keys.update(evaluation.keys)

    def _convert(self, value: Any, wanted: str) -> Any:
        if wanted == "a count":
            if type(value) is not int or value < 0:
                raise WrongType(f"{spell(value)}, not a whole number from 0 up", value)
            return value
        text = need(value, kind(""))
        if wanted == "a sha256":
            if not re.fullmatch(r"[0-9a-f]{64}", digest := text.strip().lower()):
                raise WrongType(f"{spell(text)}, not 64 hex digits", value)
            return digest
        if not text.strip() or re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
            raise WrongType("text that names no file", value)
        return locate(text, self.outcome.root)


def _need_file(path: Path, key: Key | None) -> None:
    if (there := what_is_at(path)) != "a file":
        raise _Stopped(Finding([Breach("a file", there)], key, str(path)))
