from corelet.cli import main

main(prog_name="corelet")
