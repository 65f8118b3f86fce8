from kxlab.cli.main import main

main()
