from fp8lora.cli import main

raise SystemExit(main())
