"""An error from a divided graph, worded so that TensorFlow finds the script's line for it."""

import re
from typing import Any

from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import writing

_FUNCTION = re.compile(
    rf"{{{{function_node {writing.PREFIX}[^}}]*}}}} ?|(?<=\[Op:){writing.PREFIX}\d+_"
)
_NODE = re.compile(r"{{node ([^}]*)}}")


def renamed(error: Any, names: dict[str, str]) -> Any:
    """For a plan that was made for a graph with other names."""
    message = _NODE.sub(lambda node: "{{node " + names.get(node[1], node[1]) + "}}", error.message)
    return error if message == error.message else private.op_error(error.error_code, message)


def as_the_scripts(error: Any, function: Any) -> Any:
    """Our graph has the ops of the functions that it calls, under their callers' names."""
    if not _FUNCTION.search(error.message):
        return error
    message, callers = _FUNCTION.sub("", error.message), [function]
    if node := _NODE.search(message):
        caller, _, rest = node[1].partition("/")
        while rest and (callee := private.called_by(callers[-1], caller)):
            message = message.replace("{{node " + caller + "/", "{{node ", 1)
            callers.append(callee)
            caller, _, rest = rest.partition("/")
    names = (private.definition_of(each).signature.name for each in callers)
    tags = "".join("{{function_node " + name + "}} " for name in names)
    return private.op_error(error.error_code, tags + message)
