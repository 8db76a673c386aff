"""The lines of a Markdown table."""


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def head(*columns: str) -> str:
    return f"{row(*columns)}\n{'|---' * len(columns)}|"
