# Copy to .github/workflows/. requirements.txt pins the vLLM, timm and transformers that you deploy. It names
# this package by a wheel's path or as git+URL@COMMIT, since it is on no package index.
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
      - run: vlm-tp-patch status
        env:
          VLM_TP_PATCH_STRICT: "1"
      - run: vlm-tp-patch verify --junit reports/built-in.xml
      # For a model that fits the runner's memory:
      # - run: >-
      #     vlm-tp-patch verify my/model --tp 2 --mode data --image tests/cat.jpg --image tests/dog.jpg
      #     --require-split --junit reports/model.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: verify
          path: reports
