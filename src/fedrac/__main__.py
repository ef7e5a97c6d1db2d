from fedrac.cli import main

main()
