def main() -> int:
    try:  # Ctrl-C may come during the imports.
        from tpulaunch import cli

        return cli.main()
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    raise SystemExit(main())
