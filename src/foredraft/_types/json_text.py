"""JSON that is read a line at a time."""


def escape_line_separators(data: bytes) -> bytes:
    """JSON allows these three characters unescaped, but str.splitlines would split at them."""
    for char in "\x85\u2028\u2029":
        data = data.replace(char.encode(), b"\\u%04x" % ord(char))
    return data
