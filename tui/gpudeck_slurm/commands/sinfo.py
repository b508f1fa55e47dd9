"""Lists the partitions and their hosts. Each tag is a partition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from gpudeck.client.blocking import Client
from gpudeck.errors import GpudeckError
from gpudeck.models.slurm import CLUSTER_NAME, DEFAULT_PARTITION
from gpudeck_slurm import formats, hostlist
from gpudeck_slurm.flags import Flag, Flags
from gpudeck_slurm.formats import NULL, Field, FormatColumn
from gpudeck_slurm.nodes import SHORT_STATES, Node, nodes_by_partition

_FLAGS = (
    Flag("p partition", "NAMES", "SINFO_PARTITION"),
    Flag("n nodes", "HOSTS"),
    Flag("t states state", "STATES"),
    Flag("r responding"),
    Flag("d dead"),
    Flag("o format", "FORMAT", "SINFO_FORMAT"),
    Flag("O Format", "FIELDS"),
    Flag("S sort", "KEYS", "SINFO_SORT"),
    Flag("N Node"),
    Flag("l long"),
    Flag("s summarize"),
    Flag("R list-reasons"),
    Flag("h noheader"),
    # No partition is hidden, and only hosts that are exactly alike ever share a line.
    Flag("a all e exact hide local"),
)
# {P} and {N} are the widths of the longest partition's and host's names.
_FORMATS = {
    ("list-reasons",): "%20E %9u %19H %N",
    ("Node", "long"): "%{N}N %.6D %.{P}P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
    ("Node",): "%{N}N %.6D %.{P}P %6t",
    ("summarize",): "%{P}P %.5a %.10l %.16F %N",
    ("long",): "%{P}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
    (): "%{P}P %.5a %.10l %.6D %.6t %N",
}
_STATE_FILTERS = {
    "alloc": ("allocated", "mixed", "draining"),
    "allocated": ("allocated", "mixed", "draining"),
    "down": ("down*",),
    "drain": ("drained", "draining"),
    "drained": ("drained",),
    "draining": ("draining",),
    "idle": ("idle",),
    "mix": ("mixed",),
    "mixed": ("mixed",),
    "no_respond": ("down*",),
    "all": tuple(SHORT_STATES),
}


@dataclass
class _Group:
    """One line: the hosts that are alike in every column that is shown."""

    partition: str
    nodes: list[Node] = field(default_factory=list)


def _of_node(
    letter: str | None, name: str, title: str, read: Callable[[Node], object]
) -> Field[_Group]:
    return Field(letter, name, title, lambda group: read(group.nodes[0]) if group.nodes else "n/a")


def _fixed(letter: str, name: str, title: str, text: str) -> Field[_Group]:
    return Field(letter, name, title, lambda group: text)


def _node_counts(group: _Group) -> str:
    allocated = sum(node.state in _STATE_FILTERS["alloc"] for node in group.nodes)
    idle = sum(node.state == "idle" for node in group.nodes)
    return f"{allocated}/{idle}/{len(group.nodes) - allocated - idle}/{len(group.nodes)}"


def _cpu_counts(group: _Group) -> str:
    total = sum(node.cpus for node in group.nodes)
    allocated = sum(node.allocated_cpus for node in group.nodes)
    idle = sum(node.cpus - node.allocated_cpus for node in group.nodes if not node.reason)
    return f"{allocated}/{idle}/{total - allocated - idle}/{total}"


def _starred(group: _Group) -> str:
    return f"{group.partition}*" if group.partition == DEFAULT_PARTITION else group.partition


# These add up a group's hosts, so they do not tell one group from another.
_TOTALS: list[Field[_Group]] = [
    Field("N", "nodelist", "NODELIST", lambda g: hostlist.compress(each.name for each in g.nodes)),
    Field("D", "nodes", "NODES", lambda g: len(g.nodes), lambda g: len(g.nodes)),
    Field("F", "nodeaiot", "NODES(A/I/O/T)", _node_counts),
    Field("A", "nodeai", "NODES(A/I)", lambda g: _node_counts(g).rsplit("/", 2)[0]),
    Field("C", "cpusstate", "CPUS(A/I/O/T)", _cpu_counts),
]
_FIELDS: list[Field[_Group]] = [
    *_TOTALS,
    Field("P", "partition", "PARTITION", _starred),
    Field("R", "partitionname", "PARTITION", lambda group: group.partition),
    _of_node("n", "nodehost", "HOSTNAMES", lambda node: node.name),
    _of_node("o", "nodeaddr", "NODE_ADDR", lambda node: node.name),
    _of_node("t", "statecompact", "STATE", lambda node: SHORT_STATES[node.state]),
    _of_node("T", "statelong", "STATE", lambda node: node.state),
    _of_node("E", "reason", "REASON", lambda node: node.reason or "none"),
    _of_node("c", "cpus", "CPUS", lambda node: node.cpus),
    _of_node("z", "socketcorethread", "S:C:T", lambda node: f"{node.cpus}:1:1"),
    _of_node("O", "cpusload", "CPU_LOAD", lambda node: node.load),
    _of_node("m", "memory", "MEMORY", lambda node: node.memory),
    _of_node("e", "freemem", "FREE_MEM", lambda node: node.free_memory),
    _of_node(None, "allocmem", "ALLOCMEM", lambda node: node.allocated_memory),
    _of_node("G", "gres", "GRES", lambda node: node.gres(node.worker.gpus) or NULL),
    _of_node(None, "gresused", "GRES_USED", lambda node: node.gres(node.used_gpus) or NULL),
    _of_node("f", "features", "AVAIL_FEATURES", lambda node: ",".join(node.worker.tags) or NULL),
    _of_node(
        "b", "features_act", "ACTIVE_FEATURES", lambda node: ",".join(node.worker.tags) or NULL
    ),
    _fixed("a", "available", "AVAIL", "up"),
    _fixed("l", "time", "TIMELIMIT", "infinite"),
    _fixed("L", "defaulttime", "DEFAULTTIME", "n/a"),
    _fixed("s", "size", "JOB_SIZE", "1-infinite"),
    _fixed("r", "root", "ROOT", "no"),
    _fixed("h", "oversubscribe", "OVERSUBSCRIBE", "NO"),
    _fixed("g", "groups", "GROUPS", "all"),
    _fixed("d", "disk", "TMP_DISK", "0"),
    _fixed("w", "weight", "WEIGHT", "1"),
    _fixed("u", "user", "USER", "Unknown"),
    _fixed("H", "timestamp", "TIMESTAMP", "Unknown"),
    _fixed("V", "cluster", "CLUSTER", CLUSTER_NAME),
]


def main(argv: list[str]) -> int:
    flags = Flags("sinfo", __doc__, _FLAGS, argv)
    flags.refuse_operands()
    with Client() as client:
        partitions = nodes_by_partition(client)
    columns = _columns(flags, partitions)
    groups = _groups(flags, columns, partitions)
    if "Node" in flags:
        groups.sort(key=lambda group: hostlist.sort_key(group.nodes[0].name))
    keys = flags.value("sort")
    if keys:
        formats.sort_rows(groups, keys, _FIELDS)
    if "long" in flags and "noheader" not in flags:
        formats.print_date()
    formats.print_table(columns, groups, has_header="noheader" not in flags)
    return 0


def _columns(flags: Flags, partitions: dict[str, list[Node]]) -> list[FormatColumn[_Group]]:
    named = flags.value("Format")
    if named:
        return formats.parse_named_format(named, _FIELDS)
    needs, text = next(each for each in _FORMATS.items() if all(name in flags for name in each[0]))
    text = text.format(
        P=max(9, *map(len, partitions)),
        N=max([8, *(len(node.name) for node in partitions[DEFAULT_PARTITION])]),
    )
    if "format" in flags or not needs:
        text = flags.value("format") or text
    return formats.parse_format(text, _FIELDS)


def _groups(
    flags: Flags, columns: Sequence[FormatColumn[_Group]], partitions: dict[str, list[Node]]
) -> list[_Group]:
    """Put together the hosts that would have the same line, apart from the totals."""
    is_wanted = _node_filter(flags)
    wanted_partitions = flags.items("partition")
    shown = [column.field for column in columns if column.field not in _TOTALS]
    groups: dict[tuple[object, ...], dict[str, Node]] = {}
    firsts: dict[tuple[object, ...], _Group] = {}
    for partition, nodes in partitions.items():
        if wanted_partitions is not None and partition not in wanted_partitions:
            continue
        for node in filter(is_wanted, nodes):
            alone = _Group(partition, [node])
            key = tuple(each.read(alone) for each in shown)
            key += (partition, node.name) if "Node" in flags else ()
            firsts.setdefault(key, alone)
            groups.setdefault(key, {})[node.name] = node
    if not partitions[DEFAULT_PARTITION] and not ("Node" in flags or "list-reasons" in flags):
        return [_Group(DEFAULT_PARTITION)]
    return [replace(firsts[key], nodes=list(nodes.values())) for key, nodes in groups.items()]


def _node_filter(flags: Flags) -> Callable[[Node], bool]:
    states: set[str] = set()
    for name in flags.items("states") or ["all"]:
        if name.lower() not in _STATE_FILTERS:
            raise GpudeckError(
                f"Invalid node state: {name}. gpudeck has {', '.join(_STATE_FILTERS)}."
            )
        states.update(_STATE_FILTERS[name.lower()])
    if "responding" in flags:
        states -= {"down*"}
    if "dead" in flags:
        states &= {"down*"}
    if "list-reasons" in flags:
        states &= {"down*", "drained", "draining"}
    typed = flags.value("nodes")
    names = None if typed is None else set(hostlist.expand(typed))
    return lambda node: node.state in states and (names is None or node.name in names)
