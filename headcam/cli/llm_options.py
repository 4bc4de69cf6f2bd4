"""The options of every command that talks to an OpenAI-compatible server."""

from typing import Annotated

from typer import Option

BaseUrl = Annotated[str | None, Option(help="An OpenAI-compatible server.", show_default="OpenAI")]
AllowRemote = Annotated[
    bool, Option("--allow-remote", help="Let pictures and text leave this machine.")
]
Concurrency = Annotated[int, Option(help="Requests at once.")]
Timeout = Annotated[float, Option(help="Seconds for a request.")]
Batch = Annotated[bool, Option("--batch", help="Use the Batch API, at half price.")]
Budget = Annotated[float | None, Option(help="Dollars, for all the replies in the workspace.")]
Prices = Annotated[
    tuple[float, float] | None, Option(metavar="IN OUT", help="Dollars a million tokens.")
]
RetryFailed = Annotated[
    bool, Option("--retry-failed", help="Ask again where replies were unusable.")
]
