@echo off
rem "run serve" and "run test", for Windows.
setlocal
set "python=python"
py -3 --version >nul 2>nul && set "python=py -3"
%python% "%~dp0run.py" %*
exit /b %errorlevel%
