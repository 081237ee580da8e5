from lorafold.cli import main

main()
