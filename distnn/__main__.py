"""`python -m distnn`, and the script to give `spark-submit`."""

from distnn.cli import main

if __name__ == "__main__":
    main(prog_name="distnn")
