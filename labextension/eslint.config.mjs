import tseslint from 'typescript-eslint';

export default tseslint.config(tseslint.configs.recommendedTypeChecked, {
  languageOptions: { parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname } },
  rules: {
    eqeqeq: 'error',
    'no-restricted-syntax': [
      'error',
      {
        selector: 'JSXIdentifier[name="dangerouslySetInnerHTML"], Identifier[name="innerHTML"]',
        message: "Users' text stays text."
      }
    ]
  }
});
