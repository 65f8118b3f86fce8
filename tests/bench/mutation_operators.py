"""One-line mutations of C source, of the kinds that a slip of the hand makes."""

import re

# Each is a pattern, and its replacement.
OPERATORS = (
    (r" < ", " <= "),
    (r" <= ", " < "),
    (r" > ", " >= "),
    (r" >= ", " > "),
    (r" == ", " != "),
    (r" != ", " == "),
    (r" &&(?= |$)", " ||"),
    (r" \|\|(?= |$)", " &&"),
    (r"(?<=[( ])!(?=[\w(])", ""),
    (r"\bif \(([\w>.-]+)\)$", r"if (!\1)"),
    (r"\bif \((?=.*\)$)", "if (0 && "),
    (r" \+ ", " - "),
    (r" - ", " + "),
    (r" \+= ", " -= "),
    (r" -= ", " += "),
    (r" \|= ", " &= "),
    (r" ?\| ?[A-Z][A-Z_0-9]+\b(?!\()", ""),
    (r"-E(?!INVAL|XDEV)[A-Z0-9]+\b", "-EINVAL"),
    (r"-EINVAL\b", "-EPERM"),
    (r"(?<== )0;", "1;"),
    (r"\btrue\b", "false"),
    (r"\bfalse\b", "true"),
    # A call or an assignment is left out.
    (r"^(\t+)(?!return|goto)\w+\(.*\);$", r"\1;"),
    (r"^(\t+)[\w*>.\[\]-]+ [|&+-]?= .*;$", r"\1;"),
)


def list_mutations(line):
    """Every text that one operator makes of `line`, at one position."""
    code = re.split(r'/\*|//|"', line)[0]
    return [
        line[: match.start()] + match.expand(replacement) + line[match.end() :]
        for pattern, replacement in OPERATORS
        for match in re.finditer(pattern, line)
        if match.start() < len(code)
    ]
