import js from "@eslint/js";
import globals from "globals";

const markup = "/^(innerHTML|outerHTML|insertAdjacentHTML|setHTMLUnsafe)$/";

export default [
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: {
      eqeqeq: "error",
      "no-restricted-syntax": [
        "error",
        { selector: `Identifier[name=${markup}]`, message: "A guest's text must stay text: use dom.js." },
      ],
    },
  },
];
