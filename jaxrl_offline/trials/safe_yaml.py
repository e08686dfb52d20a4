"""Read YAML from a user's file or flag, within limits that no sound config comes near."""

from typing import Any

import yaml

from jaxrl_offline.errors import InputError, shortened

MAX_SIZE = 200_000
"""The most characters in a config, both as written and with every alias replaced by what it stands for."""
MAX_DEPTH = 20
_MAX_NUMBER_LENGTH = 100


def parse_yaml(text: str | bytes, place: object) -> Any:
    """Return the value that `text` holds. Refusals start with `place`."""
    if len(text) > MAX_SIZE:
        raise InputError(f"{place}: settings take at most {MAX_SIZE // 1000} kB. A dataset goes after --data.")
    try:
        return yaml.load(text, _Loader)
    except _PastALimit as error:
        raise InputError(
            f"{place}: line {error.mark.line + 1} {error.cause}. Write the settings out plainly."
        ) from None
    except yaml.YAMLError as error:
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            problem = f"line {error.problem_mark.line + 1} is not valid YAML: {shortened(str(error.problem))}."
        else:
            problem = (
                f"not valid YAML: {str(error).splitlines()[0]}. A config is UTF-8 text; a dataset goes after --data."
            )
        raise InputError(f"{place}: {problem}") from None


class _PastALimit(Exception):
    def __init__(self, cause: str, mark: Any) -> None:
        self.cause, self.mark = cause, mark


class _Loader(yaml.SafeLoader):
    """This safe loader measures each node as if its aliases were written out, before any value is built."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._open_nodes = 0
        self._sizes: dict[yaml.Node, int] = {}
        self._depths: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Compose a node, and refuse one that is too deep or too large, or that contains itself."""
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        too_deep = _PastALimit(f"is nested over {MAX_DEPTH} deep", mark)
        if self._open_nodes > MAX_DEPTH:
            raise too_deep
        self._open_nodes += 1
        node = super().compose_node(parent, index)
        self._open_nodes -= 1
        assert node
        if not is_alias:
            self._measure(node)
        if node not in self._sizes:
            raise _PastALimit("has an alias inside what it stands for", mark)
        if self._depths[node] > MAX_DEPTH:
            raise too_deep
        if self._sizes[node] > MAX_SIZE:
            raise _PastALimit(f"has aliases that stand for over {MAX_SIZE:,} characters", mark)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Build a value, and report a scalar that cannot be converted as a YAML error with its line."""
        if not isinstance(node, yaml.ScalarNode):
            return super().construct_object(node, deep)
        if node.tag != self.DEFAULT_SCALAR_TAG and len(node.value) > _MAX_NUMBER_LENGTH:
            raise _PastALimit(f"has a number of over {_MAX_NUMBER_LENGTH} characters", node.start_mark)
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # PyYAML converts text such as 2024-13-01 without checks.
            problem = f'"{node.value}" is no {node.tag.rpartition(":")[2]}; put a text in quotes'
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build a mapping, and refuse a key that is set twice."""
        # PyYAML keeps the last of two equal keys, which would drop a whole `learner:` block without a word.
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f'"{key.value}" is set twice', problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def _measure(self, node: yaml.Node) -> None:
        if isinstance(node, yaml.ScalarNode):
            self._sizes[node], self._depths[node] = max(1, len(node.value)), 0
            return
        parts = [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
        self._sizes[node] = 1 + sum(self._sizes[part] for part in parts)
        self._depths[node] = 1 + max((self._depths[part] for part in parts), default=0)
