"""The tree that the explorer has walked, with a line for each stretch between forks."""

from unembed.decoding.tree import Node
from unembed.views.colours import tint
from unembed.views.escape import visible
from unembed.views.lines import Line, crop, length


def _stretch(node: Node) -> list[Node]:
    nodes = [node]
    while len(nodes[-1].children) == 1:
        nodes += nodes[-1].children.values()
    return nodes


def _text(nodes: list[Node], path: set[Node], here: Node, room: int) -> Line:
    """Too long a stretch loses its start, so that its end shows, or the place that the walk is at."""
    line: Line = []
    end_of_interest = 0
    for node in nodes:
        if node.token:
            line.append((visible(node.token.token).replace("␣", " "), tint(node.token.prob) if node in path else "dim"))
        else:
            line.append(("●", "dim"))
        if node is here:
            line.append(("◂", "bold"))
            end_of_interest = len(line)
    excess = length(line[: end_of_interest or None]) - room + 2
    if excess <= 0:
        return line
    first = 0
    while excess > 0 and first < len(line) - 1:
        excess -= length([line[first]])
        first += 1
    return [("…", "dim"), *line[first:]]


def branch_lines(path: list[Node], width: int, height: int) -> list[Line]:
    """`path` leads from the root to where the walk is. If the tree is too tall, the lines around there are shown."""
    taken = set(path)
    lines: list[Line] = []
    current = 0
    waiting = [(path[0], "", "")]  # each with what goes before its own line, and before those under it
    while waiting:
        node, lead, indent = waiting.pop()
        nodes = _stretch(node)
        if path[-1] in nodes:
            current = len(lines)
        lead = lead[-(width // 3) :]
        lines.append(crop([(lead, "dim"), *_text(nodes, taken, path[-1], width - len(lead))], width))
        children = sorted(nodes[-1].children.values(), key=lambda child: child.token.logprob if child.token else 0)
        for i, child in enumerate(children):  # the last is drawn first
            waiting.append((child, indent + ("├─" if i else "└─"), indent + ("│ " if i else "  ")))
    top = max(0, min(current - height // 2, len(lines) - height))
    return lines[top : top + height]
