from cinevox.cli import app

app(prog_name="cinevox")
