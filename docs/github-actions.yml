# Copy to .github/workflows/. requirements.txt pins the vLLM, timm, transformers and vlm-tp-patch that you deploy.
name: vlm-tp-patch verify
on: [push, pull_request]
jobs:
  verify:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for vLLM, which takes up to 9 GB
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: pip install --no-cache-dir -r requirements.txt
      - run: vlm-tp-patch verify --junit reports/built-in.xml
      # For a model that fits the runner's memory:
      # - run: vlm-tp-patch verify --model my/model --tp 2 --image tests/cat.jpg --require-split --junit reports/model.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: verify
          path: reports
