"""Reads the turns of `tpu-tune chat`, and prints the answers as they are written."""

import contextlib
import sys
from typing import TYPE_CHECKING

from tpu_tune.console.display import printable, say
from tpu_tune.errors import UserError

if TYPE_CHECKING:
    from tpu_tune.api.chatting import Conversation

_HELP = "End a line with \\ to go on in the next. /reset starts again, and /exit or Ctrl-D ends the chat."


def show(text: str) -> None:
    print(printable(text), end="", flush=True)


def talk(conversation: "Conversation") -> None:
    """From a pipe, each line is a turn, and an error ends the chat."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (It gives `input` editing and a history.)
        say(_HELP)
    while (text := _read_turn(is_terminal)) not in (None, "/exit"):
        if text == "/reset":
            conversation.messages.clear()
            say("The conversation starts again.")
        elif text:
            try:
                for piece in conversation.answer(text):
                    show(piece)
            except (KeyboardInterrupt, UserError) as error:
                if not is_terminal:
                    raise
                problem = f"Error: {error}" if isinstance(error, UserError) else "\nStopped."
                say(f"{problem} This turn is left out of the conversation, and /reset clears the rest.")


def _read_turn(is_terminal: bool) -> str | None:
    """None at the end of the input."""
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else ">>> ") if is_terminal else "").removesuffix("\r")
        except EOFError:
            return "\n".join(lines) or None
        except UnicodeDecodeError:
            raise UserError("The input is not UTF-8. Set the terminal or the file to UTF-8.") from None
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            return "\n".join(lines).strip()
