from lightning_dlrom.cli import main

if __name__ == "__main__":
    main()
