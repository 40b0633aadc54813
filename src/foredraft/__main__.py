from foredraft._cli import main

main()
