from fp8lora.commands.cli import main

raise SystemExit(main())
