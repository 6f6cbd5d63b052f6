from static_dist.launch._cli import main

main()
