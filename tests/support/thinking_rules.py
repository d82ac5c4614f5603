"""The rules of docs/thinking.md, written for clarity and with none of the op's state."""


def ends_in_a_loop(thoughts):
    window = thoughts[-256:]
    return len(window) == 256 and any(window[span:] == window[:-span] for span in range(1, 65))
