"""`slotwise completion`."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

SHELLS = {shell.name: shell for shell in (BashComplete, ZshComplete, FishComplete)}


@click.command()
@click.argument("shell", type=click.Choice(list(SHELLS)))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print a completion script.

    \b
    bash, in ~/.bashrc:  eval "$(slotwise completion bash)"
    zsh, in ~/.zshrc:    eval "$(slotwise completion zsh)"
    fish, once:          slotwise completion fish > ~/.config/fish/completions/slotwise.fish
    """
    click.echo(SHELLS[shell](context.find_root().command, {}, "slotwise", "_SLOTWISE_COMPLETE").source())
