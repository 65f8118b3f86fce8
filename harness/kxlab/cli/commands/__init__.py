"""One module per command group. Each defines an `app`, which `main.build_app` registers."""
