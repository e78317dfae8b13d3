from parity_cli.main import main

main()
